"""`snakemake --executor grid`: each of a workflow's jobs is one of ours, with no shared file system."""

"""Software that travels with its jobs: locked at the submit, and built once for each site."""

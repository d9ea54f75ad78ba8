"""What `grid why` says of jobs that wait in the folder of a real Slurm site."""


def test_why_names_the_backlog_and_the_dependency(grid, make_cluster):
    grid.add_site("north", make_cluster("slurm"))
    grid.configure("north", "max_jobs = 1")
    first = grid.submit("sleep 600", count=2)
    second = grid.submit("true", f"dependency = afterok:{first}.0")
    grid("wait", "--safe")
    assert "in the backlog of north, as the site's max_jobs is 1" in grid("why", f"{first}.1").stdout
    said = grid("why", second).stdout
    assert "It went ahead to north" in said and f"it waits for afterok:{first}.0" in said
    grid("rm", first, second)

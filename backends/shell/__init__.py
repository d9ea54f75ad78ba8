"""A login to a site, the `sh` processes that it runs there, and the probe of what the site is."""

"""VOMS: a virtual organisation's signed statement of a member's groups and roles."""

"""Remote access: who a caller is, and what they may ask for. docs/guides/remote-access.md says more."""

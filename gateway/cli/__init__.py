"""The `backstay` command. A module here imports the rest of the gateway only when it runs."""

"""What the commands share: settings files, units, progress and exit codes."""

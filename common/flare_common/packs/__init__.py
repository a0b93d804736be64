"""Packs: a task with the files that it imports, signed for devices to take over the link."""

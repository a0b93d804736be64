"""The course of a run, as a state machine with no socket and no clock of its own."""

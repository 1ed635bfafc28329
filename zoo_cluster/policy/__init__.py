"""Pure rules that map facts and the time to actions. They touch no clock, socket or process."""

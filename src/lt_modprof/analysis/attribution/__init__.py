"""Which module, phase and step each event of a trace belongs to."""

"""What a running job says of itself and can be asked, from a thread of its own on each rank."""

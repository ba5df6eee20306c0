"""Finding and breaking circles of calls that hold the slots which their own nested calls need."""

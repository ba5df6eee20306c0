"""Moving the objects of the data store, among clients, gateways and pods."""

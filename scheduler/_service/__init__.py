"""The calls: engine plus ledger. Workers, the brokerless mode and `Simulation` all run this."""

"""What every model and algorithm shares: the protocol, the data's layout and the bound."""

"""Which stages run as one and where, and the stages that run in their place."""

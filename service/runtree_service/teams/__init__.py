"""Teams: agents that are a YAML file of states. They run on the public `ctx` alone."""

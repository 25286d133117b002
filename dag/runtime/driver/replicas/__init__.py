"""The driver's side of replicas: who the members are, and how they join and leave."""

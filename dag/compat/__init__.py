"""Everything that knows Ray's private names: the hooks into `bind`, and calls on actors."""

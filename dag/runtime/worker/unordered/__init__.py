"""An actor's side of an unordered graph. Its mailbox decides what runs, and these run it."""

"""What `halfstep.load`, `halfstep.train` and the commands do: they put the other packages together."""

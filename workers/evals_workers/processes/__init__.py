"""Child processes: forking, supervision, commands, cleanup and file locks."""

"""Work out what a command would change. They read a state, and write nothing."""

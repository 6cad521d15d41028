"""What judges hosts: the conditions of every stack, and a stack's plugins."""

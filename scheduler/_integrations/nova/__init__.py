"""A gateway that answers nova-conductor in place of nova-scheduler."""

"""Changes to the policy: checked, committed, and warned of."""

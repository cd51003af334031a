"""Results from the files that `save` wrote, in this release or an earlier one."""

"""From sites to rows: tasks, their scheduling, and the journal from which a broken run goes on."""

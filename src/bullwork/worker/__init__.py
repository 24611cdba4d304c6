"""The worker. A job passes through `pump` (claim), `dispatch` and `policy` (admit), `limits`, `execute`,
and `pump` again (settle). `leases` and `upkeep` run beside that, on the background loop."""

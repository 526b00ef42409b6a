from paddle_qb.cli import main

raise SystemExit(main())

from treadle.cli.main import main

raise SystemExit(main())

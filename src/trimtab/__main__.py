from trimtab.cli.main import main

raise SystemExit(main())

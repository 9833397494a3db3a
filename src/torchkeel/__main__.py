from torchkeel.cli import main

raise SystemExit(main())

from kitaru_jev.cli import main

raise SystemExit(main())

from kubetune.main import main

main()

from .workloads.budget import main

main()

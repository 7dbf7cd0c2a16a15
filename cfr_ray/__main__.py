from cfr_ray.cli.main import main

main()

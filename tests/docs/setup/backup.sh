printf 'time,rpm\n2024-05-01T08:00Z,900.5\n' | iotpool import - --to root.plant.north.p1 --url old-server:6667

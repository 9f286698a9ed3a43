mkdir dump
printf 'Time,root.plant.p1.rpm\n2025-01-31 14:05:00,901.5\n' > dump/dump0_0.csv
printf 'time,site,rpm\n2025-01-31T14:05:00+08:00,north,901.5\n' > pumps.csv

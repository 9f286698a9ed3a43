mkdir daily
printf 'time,power\n2025-01-31T14:05Z,20\n' > daily/t1_2025-01-31.csv

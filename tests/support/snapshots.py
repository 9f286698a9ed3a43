"""All that a server holds of a subtree or a table, by plain SQL, for comparing two places."""

from iotpool.data.names import sql_name, sql_path


def tree_snapshot(pool, root):
    """With ``root`` left out of every path."""

    def listing(sql, *dropped):
        result = pool.query(sql)
        kept = [index for index, name in enumerate(result.columns) if name not in dropped]
        return {row[0].removeprefix(root): [row[index] for index in kept[1:]] for row in result}

    devices = listing(f"show devices {root}") | listing(f"show devices {root}.**")
    points = {}
    for device in devices:
        result = pool.query(f"select * from {sql_path(root + device)}")
        for time, *values in result.rows(ticks=True):
            for series, value in zip(result.columns[1:], values, strict=True):
                if value is not None:
                    points[series.removeprefix(root), time] = repr(value)
    return {"devices": devices, "series": listing(f"show timeseries {root}.**", "Database"), "points": points}


def table_snapshot(pool, table, details=""):
    ttl = dict(pool.query("show tables"))[table]
    columns = list(pool.query(f"describe {sql_name(table)} {details}"))
    rows = sorted(map(repr, pool.query(f"select * from {sql_name(table)}").rows(ticks=True)))
    return {"ttl": ttl, "columns": columns, "rows": rows}

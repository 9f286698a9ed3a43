import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.LongBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import org.apache.iotdb.isession.ITableSession;
import org.apache.iotdb.session.Session;
import org.apache.iotdb.session.TableSessionBuilder;
import org.apache.tsfile.enums.ColumnCategory;
import org.apache.tsfile.enums.TSDataType;
import org.apache.tsfile.utils.Binary;
import org.apache.tsfile.utils.BitMap;
import org.apache.tsfile.write.record.Tablet;
import org.apache.tsfile.write.schema.IMeasurementSchema;
import org.apache.tsfile.write.schema.MeasurementSchema;

/**
 * Writes works with the official Java client, used the fastest way that we found: two threads, rows
 * grouped by device, tablets made of whole arrays, and no RPC compression. Three lines from java.py make
 * it prepare, write and close a job. It serves many jobs, so that the JVM is warm.
 */
public class Driver {
  static final int THREADS = 2;
  static final long NULL = Long.MAX_VALUE; // as a double, a NaN

  final String method, url, database, target;
  final int requestRows;
  final boolean arrivesByRow, aligned;
  final List<String> tags, fields;
  final Binary[] texts;
  final List<TSDataType> types;
  final List<Binary[]> devices = new ArrayList<>();
  final List<String> paths = new ArrayList<>();
  final long[] times, deviceOfRow;
  final long[][] cells;
  final List<AutoCloseable> sessions = new ArrayList<>();

  public static void main(String[] arguments) throws Exception {
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
    ExecutorService threads = Executors.newFixedThreadPool(THREADS);
    try {
      for (String folder; (folder = input.readLine()) != null; ) {
        Driver job = new Driver(Path.of(folder));
        List<Callable<Void>> halves = new ArrayList<>();
        for (int thread = 0; thread < THREADS; thread++) halves.add(job.prepare(thread));
        System.gc();
        System.out.println("ready");
        input.readLine();
        for (Future<Void> half : threads.invokeAll(halves)) half.get();
        System.out.println("done");
        input.readLine();
        for (AutoCloseable session : job.sessions) session.close();
        System.out.println("closed");
      }
    } finally {
      threads.shutdownNow();
    }
  }

  Driver(Path folder) throws Exception {
    List<List<String>> lines = new ArrayList<>();
    for (String line : Files.readAllLines(folder.resolve("job.txt"))) {
      lines.add(line.isEmpty() ? List.of() : List.of(line.split("\t")));
    }
    method = lines.get(0).get(0);
    url = lines.get(0).get(1);
    database = lines.get(0).get(2);
    target = lines.get(0).get(3);
    requestRows = Integer.parseInt(lines.get(0).get(4));
    arrivesByRow = Boolean.parseBoolean(lines.get(0).get(5));
    aligned = Boolean.parseBoolean(lines.get(0).get(6));
    tags = lines.get(1);
    fields = lines.get(2);
    types = lines.get(3).stream().map(TSDataType::valueOf).toList();
    texts = binaries(lines.get(4));
    for (List<String> key : lines.subList(5, lines.size())) {
      devices.add(binaries(key));
      paths.add(key.isEmpty() ? target : target + "." + String.join(".", key));
    }
    byte[] bytes = Files.readAllBytes(Path.of(lines.get(0).get(7)));
    LongBuffer numbers = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN).asLongBuffer();
    int rows = numbers.remaining() / (2 + fields.size());
    numbers.get(times = new long[rows]).get(deviceOfRow = new long[rows]);
    cells = new long[fields.size()][rows];
    for (long[] column : cells) numbers.get(column);
  }

  /** Connects, and returns a thread's share: every other device, or every other tablet of a lone one. */
  Callable<Void> prepare(int thread) throws Exception {
    int[] rows =
        IntStream.range(0, times.length)
            .filter(row -> (devices.size() > 1 ? deviceOfRow[row] : row / requestRows) % THREADS == thread)
            .toArray();
    if (method.equals("table")) {
      ITableSession session =
          new TableSessionBuilder()
              .nodeUrls(List.of(url))
              .database(database)
              .enableRedirection(false)
              .enableAutoFetch(false)
              .enableCompression(false)
              .build();
      sessions.add(session);
      return () -> writeTable(session, rows);
    }
    Session session =
        new Session.Builder()
            .nodeUrls(List.of(url))
            .enableRedirection(false)
            .enableAutoFetch(false)
            .enableIoTDBRpcCompression(false)
            .build();
    session.open();
    sessions.add(session::close);
    return () -> method.equals("records") ? writeRecords(session, rows) : writeTree(session, rows);
  }

  /** Rows that arrive one by one can be grouped only within a request. */
  Void writeTable(ITableSession session, int[] rows) throws Exception {
    List<IMeasurementSchema> schema = schema(tags);
    List<ColumnCategory> roles = new ArrayList<>(ColumnCategory.nCopy(ColumnCategory.FIELD, fields.size()));
    roles.addAll(ColumnCategory.nCopy(ColumnCategory.TAG, tags.size()));
    if (!arrivesByRow) rows = byDevice(rows);
    for (int start = 0; start < rows.length; start += requestRows) {
      int[] some = Arrays.copyOfRange(rows, start, Math.min(rows.length, start + requestRows));
      if (arrivesByRow) some = byDevice(some);
      BitMap[] nulls = new BitMap[schema.size()];
      Object[] values = values(some, nulls);
      for (int tag = 0; tag < tags.size(); tag++) {
        Binary[] column = new Binary[some.length];
        for (int at = 0; at < some.length; at++) column[at] = devices.get((int) deviceOfRow[some[at]])[tag];
        values[fields.size() + tag] = column;
      }
      session.insert(new Tablet(target, schema, roles, gather(times, some), values, nulls, some.length));
    }
    return null;
  }

  /** A tablet for each device, several in a request. */
  Void writeTree(Session session, int[] rows) throws Exception {
    List<IMeasurementSchema> schema = schema(List.of());
    rows = byDevice(rows);
    for (int start = 0; start < rows.length; ) {
      Map<String, Tablet> tablets = new HashMap<>();
      for (int end = Math.min(rows.length, start + requestRows), stop = start; start < end; start = stop) {
        while (stop < end && deviceOfRow[rows[stop]] == deviceOfRow[rows[start]]) stop++;
        int[] some = Arrays.copyOfRange(rows, start, stop);
        String path = paths.get((int) deviceOfRow[some[0]]);
        BitMap[] nulls = new BitMap[schema.size()];
        tablets.put(path, new Tablet(path, schema, gather(times, some), values(some, nulls), nulls, some.length));
      }
      if (aligned) session.insertAlignedTablets(tablets);
      else session.insertTablets(tablets);
    }
    return null;
  }

  /** Lists of records of doubles, which the client turns into tablets. */
  Void writeRecords(Session session, int[] rows) throws Exception {
    for (int start = 0; start < rows.length; start += requestRows) {
      List<String> targets = new ArrayList<>();
      List<Long> rowTimes = new ArrayList<>();
      List<List<String>> rowFields = new ArrayList<>();
      List<List<TSDataType>> rowTypes = new ArrayList<>();
      List<List<Object>> rowValues = new ArrayList<>();
      for (int index = start; index < Math.min(rows.length, start + requestRows); index++) {
        List<Object> values = new ArrayList<>(cells.length);
        for (long[] column : cells) values.add(Double.longBitsToDouble(column[rows[index]]));
        targets.add(paths.get((int) deviceOfRow[rows[index]]));
        rowTimes.add(times[rows[index]]);
        rowFields.add(fields);
        rowTypes.add(types);
        rowValues.add(values);
      }
      session.insertAlignedRecords(targets, rowTimes, rowFields, rowTypes, rowValues);
    }
    return null;
  }

  /** A counting sort, which keeps each device's rows in their order. */
  int[] byDevice(int[] rows) {
    int[] next = new int[devices.size() + 1], sorted = new int[rows.length];
    for (int row : rows) next[(int) deviceOfRow[row] + 1]++;
    Arrays.parallelPrefix(next, Integer::sum);
    for (int row : rows) sorted[next[(int) deviceOfRow[row]]++] = row;
    return sorted;
  }

  List<IMeasurementSchema> schema(List<String> tagNames) {
    List<IMeasurementSchema> schema = new ArrayList<>();
    for (int field = 0; field < fields.size(); field++) {
      schema.add(new MeasurementSchema(fields.get(field), types.get(field)));
    }
    for (String tag : tagNames) schema.add(new MeasurementSchema(tag, TSDataType.STRING));
    return schema;
  }

  /** An array for each field, with room for as many columns as `nulls` has, which it fills. */
  Object[] values(int[] rows, BitMap[] nulls) {
    Object[] values = new Object[nulls.length];
    for (int field = 0; field < cells.length; field++) {
      long[] column = gather(cells[field], rows);
      for (int at = 0; at < column.length; at++) {
        if (column[at] != NULL) continue;
        if (nulls[field] == null) nulls[field] = new BitMap(column.length);
        nulls[field].mark(at);
        column[at] = 0;
      }
      values[field] = typed(column, types.get(field));
    }
    return values;
  }

  Object typed(long[] column, TSDataType type) {
    if (type == TSDataType.INT64) return column;
    if (type == TSDataType.DOUBLE) {
      double[] reals = new double[column.length];
      for (int at = 0; at < column.length; at++) reals[at] = Double.longBitsToDouble(column[at]);
      return reals;
    }
    if (type == TSDataType.BOOLEAN) {
      boolean[] flags = new boolean[column.length];
      for (int at = 0; at < column.length; at++) flags[at] = column[at] != 0;
      return flags;
    }
    Binary[] words = new Binary[column.length];
    for (int at = 0; at < column.length; at++) words[at] = texts[(int) column[at]];
    return words;
  }

  static long[] gather(long[] column, int[] rows) {
    long[] gathered = new long[rows.length];
    for (int at = 0; at < rows.length; at++) gathered[at] = column[rows[at]];
    return gathered;
  }

  static Binary[] binaries(List<String> texts) {
    return texts.stream().map(text -> new Binary(text, StandardCharsets.UTF_8)).toArray(Binary[]::new);
  }
}

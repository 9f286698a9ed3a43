<configuration>
  <appender name="console" class="ch.qos.logback.core.ConsoleAppender">
    <encoder>
      <pattern>%d{HH:mm:ss.SSS} %level %logger{0}: %msg%n%ex{6}</pattern>
    </encoder>
  </appender>
  <!-- These say when a node has started. -->
  <logger name="org.apache.iotdb.confignode.service.ConfigNode" level="INFO"/>
  <logger name="org.apache.iotdb.db.service.DataNode" level="INFO"/>
  <root level="${iotpool.log:-WARN}">
    <appender-ref ref="console"/>
  </root>
</configuration>

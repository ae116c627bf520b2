<!-- For TorchServe's log-config flag. Its default log writes several lines for each request, which slows small ones. -->
<Configuration>
  <Appenders>
    <Console name="console">
      <PatternLayout pattern="%d{ISO8601} %p %t %m%n"/>
    </Console>
  </Appenders>
  <Loggers>
    <!-- What workers print, which includes a handler's tracebacks. -->
    <Logger name="MODEL_LOG" level="info">
      <Filters>
        <StringMatchFilter text="Backend received inference at" onMatch="DENY" onMismatch="NEUTRAL"/>
        <StringMatchFilter text="self._entry_point=" onMatch="DENY" onMismatch="NEUTRAL"/>
      </Filters>
    </Logger>
    <Root level="warn">
      <AppenderRef ref="console"/>
    </Root>
  </Loggers>
</Configuration>

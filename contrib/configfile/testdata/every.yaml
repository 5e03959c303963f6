# Every key, each with a value that is not its default.
preset: default
timeouts:
  connect: 2s
  attempt: 500ms
  body_idle: 1m30s
  total: 5m
  min_rate: 1024
  attempt_floor: 50ms
  first_byte: 20s
retry:
  disabled: true
  max_attempts: 11
  base_delay: 250ms
  max_delay: 4s
  max_retry_after: 2m
  resend_incomplete_uploads: true
  idempotency_headers:
    https://pay.example.com/v1: Idempotency-Key
  budget:
    tokens: 100
    per_success: 0.25
    per_second: 2
breaker:
  disabled: true
  failures: 7
  failure_rate: 0.4
  slow_call: 3s
  slow_call_rate: 0.75
  window: 30s
  min_calls: 40
  open_for: 2s
  max_open_for: 20s
  successes: 3
  grace: off
hold_off:
  disabled: true
  max_pause: 8s
  max_wait: 9s
rate_limit:
  disabled: true
  per_second: 12.5
  burst: 1
  smooth: true
  max_wait: 1s
bulkhead:
  disabled: true
  max_concurrent: 64
  max_queue: 1500
  max_wait: 750ms
  adaptive: true
resume:
  disabled: true
  max_resumes: 9
prefixes:
  https://files.example.com/v2:
    preset: upload
    bulkhead:
      max_concurrent: 4

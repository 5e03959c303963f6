-- GCRA behind a FIFO queue. A call reserves its start time only once that is within
-- horizon. Until then it holds a leased ticket, so a call that is cancelled or whose
-- process dies consumes no quota, and a restart of Redis loses few reservations.
--
-- Arguments are in seconds. Results are integers, in microseconds.
local schedule_key, queue_key, leases_key = KEYS[1], KEYS[2], KEYS[3]
local ticket, arrival = ARGV[1], tonumber(ARGV[2])
local interval, burst, max_wait = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local horizon, known_backlog = tonumber(ARGV[6]), tonumber(ARGV[7])

local REJECTED, QUEUED, GRANTED = 0, 1, 2
local MIN_POLL_INTERVAL, MAX_POLL_INTERVAL, POLLS_PER_SECOND = 0.5, 30, 2000
local LEASE_MARGIN, QUEUE_TTL, MAX_EVICTIONS = 1, 60, 1000
local EPOCH = 1483228800 -- 2017, so that a double resolves microseconds

local time = redis.call('TIME')
local now = time[1] - EPOCH + time[2] / 1e6
if arrival == 0 then
  arrival = math.floor(now * 1e6)
end

-- Every run starts with a write, so a Redis that rejects writes fails every run.
redis.call('ZADD', queue_key, arrival, ticket)
redis.call('EXPIRE', queue_key, QUEUE_TTL)
local poll_interval = redis.call('ZCARD', queue_key) / POLLS_PER_SECOND
poll_interval = math.min(math.max(poll_interval, MIN_POLL_INTERVAL), MAX_POLL_INTERVAL)
redis.call('ZADD', leases_key, now + poll_interval + LEASE_MARGIN, ticket)
redis.call('EXPIRE', leases_key, QUEUE_TTL)

local function dequeue(...)
  redis.call('ZREM', queue_key, ...)
  redis.call('ZREM', leases_key, ...)
end

local expired = redis.call('ZRANGEBYSCORE', leases_key, '-inf', now, 'LIMIT', 0, MAX_EVICTIONS)
if #expired > 0 then
  dequeue(unpack(expired))
end

-- backlog is the time until the whole burst is available again.
local function store_backlog(backlog)
  redis.call('SET', schedule_key, now + backlog, 'EX', math.max(math.ceil(backlog), 1))
end

local empty_at, backlog = redis.call('GET', schedule_key), known_backlog
if empty_at then
  backlog = math.max(tonumber(empty_at) - now, 0)
elseif backlog > 0 then
  store_backlog(backlog) -- Redis has lost the key
end

local next_start = backlog + (1 - burst) * interval
local wait = math.max(next_start + redis.call('ZRANK', queue_key, ticket) * interval, 0)
local status
if wait > max_wait then
  status = REJECTED
  dequeue(ticket)
elseif wait > horizon then
  status, wait = QUEUED, math.min(wait - horizon / 2, poll_interval)
else
  status, wait, backlog = GRANTED, math.max(next_start, 0), backlog + interval
  dequeue(ticket)
  store_backlog(backlog)
end
return {status, math.ceil(wait * 1e6), math.floor(backlog * 1e6), arrival}

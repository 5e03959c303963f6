package policies

// Reason is why a failed attempt was not retried.
type Reason string

// The reasons for declining a retry.
const (
	PermanentFailure  Reason = "the failure would only repeat (Retry.Classify)"
	RetryForbidden    Reason = "the server said not to retry (X-Should-Retry or Stripe-Should-Retry)"
	RetryDisabled     Reason = "retries are off (Retry.Disabled or WithoutRetry)"
	NotRepeatable     Reason = "the server may have processed the request, which has no idempotency key (Retry.IdempotencyHeaders)"
	ReconcileFailed   Reason = "Retry.Reconcile could not tell whether the server processed the request"
	BodyNotReplayable Reason = "the body cannot be sent again (Request.GetBody is nil or failed)"
	AttemptsUsed      Reason = "Retry.MaxAttempts was reached"
	BudgetEmpty       Reason = "Retry.Budget is empty"
	RetryAfterTooLong Reason = "the server asked for a wait above Retry.MaxRetryAfter"
	NoTimeLeft        Reason = "the deadline leaves no time for it"
	CallCanceled      Reason = "the call was canceled"
	RouteUnsafe       Reason = "a fallback route was skipped, since the server may have processed the request (Route.AcceptDuplicates, WithIdempotent, Retry.Reconcile)"
	RewriteFailed     Reason = "a fallback route was skipped, since its Rewrite failed"
	RouteAvailable    Reason = "a fallback route is tried first"
	AttemptRefused    Reason = "a breaker or a limit rejected the attempt"
)

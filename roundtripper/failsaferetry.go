package roundtripper

import (
	"net/http"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/common"
	"github.com/failsafe-go/failsafe-go/policy"
)

type (
	policyResult = common.PolicyResult[*http.Response]
	policyFunc   = func(failsafe.Execution[*http.Response]) *policyResult
)

// failsafeCallKey holds the *failsafeCall in the context of its executions.
type failsafeCallKey struct{}

// guardedPolicy makes a retry policy return a failure that must not be resent, in place of waiting to
// retry it. Canceling the execution would also skip the policies around it. Other policies are unaffected.
type guardedPolicy struct {
	failsafe.Policy[*http.Response]
}

func (p guardedPolicy) ToExecutor(typeToken *http.Response) any {
	return guardedExecutor{p.Policy.ToExecutor(typeToken).(policyApplier)}
}

type policyApplier interface {
	Apply(inner policyFunc) policyFunc
}

type guardedExecutor struct{ policyApplier }

func (e guardedExecutor) Apply(inner policyFunc) policyFunc {
	apply := e.policyApplier.Apply(func(execution failsafe.Execution[*http.Response]) *policyResult {
		if guarded, ok := execution.(guardedExecution); ok {
			execution = guarded.ExecutionInternal // failsafe-go requires its own type at the innermost level
		}
		return inner(execution)
	})
	return func(execution failsafe.Execution[*http.Response]) *policyResult {
		return apply(guardedExecution{execution.(policy.ExecutionInternal[*http.Response])})
	}
}

type guardedExecution struct {
	policy.ExecutionInternal[*http.Response]
}

// RecordResult is what a retry policy calls before its delay. It returns any result that it gets back.
func (e guardedExecution) RecordResult(result *policyResult) *policyResult {
	if canceled := e.ExecutionInternal.RecordResult(result); canceled != nil {
		return canceled
	}
	f := e.Context().Value(failsafeCallKey{}).(*failsafeCall)
	f.lock <- struct{}{}
	defer func() { <-f.lock }()
	if !f.isFinished && !f.mayResend() {
		return result
	}
	return nil
}

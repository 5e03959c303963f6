// Package simulation runs holdfast and other libraries against outages, overload and
// rate limits in virtual time. It has only test files, because testing/synctest needs a *testing.T.
//
// A plain run checks holdfast's goals. This prints every table and redraws the chart:
//
//	go test ./simulation -v -run TestReport -report
//
// docs/outages.md has the method and the results.
package simulation

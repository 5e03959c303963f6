// Package holdfast makes an existing http.Client survive slow, failing and
// overloaded servers, without sending twice what must happen once.
//
// This package holds no code. Start with roundtripper.Wrap:
//
//   - roundtripper: the layers, and the standard stack built from them.
//   - policies: the configuration, its presets, the errors and the events.
//   - multipart: a form body that streams files and can be sent again.
//   - bodydeadline: stall detection for any body, usable alone.
//   - chaos: a transport that injects faults, for testing any client.
package holdfast

"""Stand-ins for absent hardware, and the conformance suite for communicators."""

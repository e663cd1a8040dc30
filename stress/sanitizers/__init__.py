"""The native engine under ThreadSanitizer, AddressSanitizer and UBSan."""

# The same as attention=reference attention.upcast=true, under a name that a sweep can list.
name: reference
upcast: true

BEGIN {
    for (n = 2; n < limit; n++)
        if (!(n in composite)) {
            count++
            for (multiple = n * n; multiple < limit; multiple += n) composite[multiple]
        }
    print count
}

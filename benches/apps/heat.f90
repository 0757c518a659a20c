! Jacobi iteration for the heat equation in a square, with coarrays. Each image has a strip of columns.
!
!   heat POINTS_PER_SIDE STEPS
!
! It prints the seconds of all steps, and the total heat.
program heat
    use iso_fortran_env, only: int64, real64
    implicit none
    real(real64), allocatable :: old(:, :)[:], new(:, :)
    real(real64) :: change, total
    integer(int64) :: began, ended, ticks
    integer :: side, width, steps, step, me

    side = argument(1)
    steps = argument(2)
    me = this_image()
    width = side / num_images()
    allocate (old(0:side + 1, 0:width + 1)[*], new(side, width))
    old = 0
    old(0, :) = 1
    sync all

    call system_clock(began, ticks)
    do step = 1, steps
        new = (old(0:side - 1, 1:width) + old(2:side + 1, 1:width) &
               + old(1:side, 0:width - 1) + old(1:side, 2:width + 1)) / 4
        change = maxval(abs(new - old(1:side, 1:width)))
        call co_max(change)
        old(1:side, 1:width) = new
        if (me > 1) old(1:side, width + 1)[me - 1] = new(:, 1)
        if (me < num_images()) old(1:side, 0)[me + 1] = new(:, width)
        sync all
    end do
    call system_clock(ended)

    total = sum(new)
    call co_sum(total)
    if (me == 1) print '(a, f0.6, /, a, es14.7)', 'seconds ', real(ended - began, real64) / ticks, 'result ', total

contains

    integer function argument(number)
        integer, intent(in) :: number
        character(20) :: text
        call get_command_argument(number, text)
        read (text, *) argument
    end function
end program
